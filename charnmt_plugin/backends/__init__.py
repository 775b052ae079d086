"""Decoding backends: each computes decoder steps for one kind of device and precision."""
