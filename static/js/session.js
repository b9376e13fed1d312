// Some browsers restore even a `no-store` page from their back-forward cache, without asking the server.

import { buildApiUrl } from "./lib/api.js";

addEventListener("pageshow", async ({ persisted }) => {
  if (!persisted) return;
  document.body.style.visibility = "hidden";
  const response = await fetch(buildApiUrl("/runs", { limit: 1 })).catch(() => null);
  if (response?.ok) document.body.style.visibility = "";
  else location.reload();
});
