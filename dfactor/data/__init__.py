"""Containers and files to blocks plus labels, and back."""
