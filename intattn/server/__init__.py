"""`intattn serve`: OpenAI's routes over one batch, and over encoders. It needs the extra `serve`."""
