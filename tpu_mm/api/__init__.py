"""The bodies of OpenAI's requests and answers, apart from how they travel."""
