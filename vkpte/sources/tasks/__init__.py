"""Finds a checkpoint's task, and what its file must store to do that task without transformers.

Each step raises ExportError for what it cannot reproduce. The file then has no task, and says why.
"""
