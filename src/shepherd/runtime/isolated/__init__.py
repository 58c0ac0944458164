"""`sp.load_task`: untrusted source runs in a sandbox, as the guest, and asks this process for each effect."""
