"""Works out the state of each replica and endpoint (serving, stuck, down and so on), and records uptime."""
