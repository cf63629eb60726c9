"""What can happen to a row of logits. `order` lists the stages."""
