"""Terminal, JSON, Markdown and HTML reports, each from one ``Run``."""
