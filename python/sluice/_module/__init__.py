"""Hooks that put any torch.nn.Module on the engine. They know nothing of ranks or tiers."""
