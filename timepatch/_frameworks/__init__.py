"""Which probes go where in each framework. A framework is never imported from here."""
