"""Built-in models, data sets and losses, and the loading of users' own."""
