"""The template, style and scripts of report.html."""
