"""The transformers engine. docs/architecture.md says what each file does."""
