"""Benchmarks of ops and whole models beside their peers, and the offline tuner."""
