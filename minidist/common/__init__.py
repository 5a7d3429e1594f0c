"""What every other folder may import: options, errors, results, sequences and plans. It holds no tensor."""
