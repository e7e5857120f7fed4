export const BUDGET_FIELDS = {
  max_cost: { type: "number", title: "Cost limit", description: "In US dollars. At a limit the work pauses." },
  max_tokens: { type: "integer", title: "Token limit" },
};

export const BUDGET_FORM = { schema: { properties: BUDGET_FIELDS }, initial: {} };
