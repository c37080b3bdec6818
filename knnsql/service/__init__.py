"""What knnsql serve does under any protocol. Each protocol is a package in here, and nothing else knows of one.

After `sandbox.lock_down`, the protocols share one `pool`. Each opens a call in it for a request, and hands that to
`execution`.
"""
