"""From a plain NumPyro or Pyro program to closed-form updates. docs/compiler.md follows the steps."""
