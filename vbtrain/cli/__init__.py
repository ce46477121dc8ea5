"""The commands, and everything that is drawn in a terminal. Nothing else imports this."""
