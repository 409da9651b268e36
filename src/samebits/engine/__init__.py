"""Requests, pages and the scheduler, which know no torch, and the runner that drives the device."""
