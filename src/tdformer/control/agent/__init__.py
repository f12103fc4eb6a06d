"""The agent learns in context: its experience sets a model, and TD layers plan in that model."""
