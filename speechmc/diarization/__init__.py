"""Who spoke when: Gibbs chains over a whole recording. docs/conversations.md gives the model."""
