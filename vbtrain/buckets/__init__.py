"""Object stores: `url.py` has the interface, and only `service.py` imports obstore."""
