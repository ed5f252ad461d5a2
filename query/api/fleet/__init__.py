"""The reads behind the console's pages on GPUs, jobs and teams."""
