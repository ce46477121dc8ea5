"""Language models and their data, through transformers. Its packages are the extra `lm`."""
