"""Moving tensors and small messages among workers."""
