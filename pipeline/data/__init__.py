"""Rows and columns in memory."""
