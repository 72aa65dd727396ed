"""How long each kind of large request holds up the router's other clients, and its memory."""
