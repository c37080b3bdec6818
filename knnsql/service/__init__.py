"""What knnsql serve does under any protocol. Each protocol is a package in here, and nothing else knows of one.

A protocol calls `sandbox.lock_down` once, opens a call in the `pool` for each request, and hands it to `execution`.
"""
