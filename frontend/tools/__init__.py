"""Tools that check and measure the engine: `tercet verify` and `tercet bench`. Serving needs neither."""
