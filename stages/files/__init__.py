"""The sources that read files."""
