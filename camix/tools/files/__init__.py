"""Readers of users' image folders, arrays, tables and prediction files."""
