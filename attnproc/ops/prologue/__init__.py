"""What comes before attention: q/k norm, rotary embedding and the joining of streams, in one pass over memory."""
