"""CooperBench: two features of one repository, done by one agent or by two at once."""
