"""The loops that run any model's updates. They differ in what they do with each block's target."""
