"""softmax(q kᵀ · scale + mask) v. Beside the usual parts: `arguments` checks a call, and `sdpa` takes torch's."""
