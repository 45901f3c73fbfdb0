"""The agent: one step loop, one scheduler, and the views of them."""
