"""The process that builds a monitored program's tables and writes them. It never imports torch."""
