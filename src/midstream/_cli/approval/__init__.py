"""Which calls may run: the rules, and asking the person."""
