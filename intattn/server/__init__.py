"""`intattn serve`: OpenAI's routes over one batch. It needs the extra `serve`."""
