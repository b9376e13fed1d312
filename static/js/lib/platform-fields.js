// The target and device form fields.

import { createSelectField } from "./widgets.js";

const TARGETS = { sm_70: "V100", sm_75: "T4", sm_80: "A100", sm_86: "A10", sm_89: "L4", sm_90: "H100", sm_100: "B200" };

export function createPlatformFields(target = "", device = "auto") {
  const gpusByTarget = Object.entries({ ...(target && { [target]: "" }), ...TARGETS });
  /** @type {[string, string][]} */
  const targets = gpusByTarget.map(([name, gpu]) => [name, gpu ? `${name} (${gpu})` : name]);
  return [
    createSelectField("Target", [["", "Automatic"], ...targets], target, { name: "target" }),
    createSelectField(
      "Device",
      [
        ["auto", "Automatic"],
        ["cpu", "CPU"],
        ["cuda", "GPU"],
      ],
      device,
      { name: "device" },
    ),
  ];
}
