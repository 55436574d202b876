"""Compiled message updates and layouts: arrays in, arrays out.

A prefetch distance is a number of loop steps. It must outlast a load from main memory, so cheap
steps need more of them; too many, and lines are evicted before their use. It changes no result.
A cache line has 64 bytes, so consecutive prefetches of float32 are 16 entries apart.
"""
