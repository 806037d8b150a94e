"""Devices, hosts, each backend's choices, memory, process settings and progress."""
