"""What a user names -> files -> splits -> records, with the account of what is left out."""
