"""The command line, and the tools that need both the exporter and the runtime."""
