"""Any other server with OpenAI's routes, such as vLLM's and llama.cpp's."""
