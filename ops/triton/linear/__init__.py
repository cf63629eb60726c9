"""Linear layers: how quantised weights lie on a card, and the products that read them."""
