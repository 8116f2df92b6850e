"""What is stored: model files, saved states and receipts, as plain data in and out."""
