"""`midstream check`: small requests that show what works with a model."""
