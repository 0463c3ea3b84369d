"""File views."""
