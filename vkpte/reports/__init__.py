"""Results as files to open elsewhere: a self-contained HTML page, and a trace for Perfetto."""

from vkpte.reports.page import Page, Section, write_page
from vkpte.reports.perfetto import write_trace

__all__ = ["Page", "Section", "write_page", "write_trace"]
