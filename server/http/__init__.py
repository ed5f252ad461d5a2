"""HTTP below the routes: connections and their limits, access control, bodies, parameters and errors."""
