"""From prompts to text: options, sampling, speculation and batching."""
