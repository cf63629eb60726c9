// An agent with one tool, on the AI SDK. It prints the answer, or the error that ended it.
import { readFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, url, apiKey, prompt] = process.argv.slice(2);
const settings = { baseURL: `${url}/v1`, apiKey };
const providers = {
  openai: () => createOpenAI(settings),
  anthropic: () => createAnthropic(settings),
  compatible: () => createOpenAICompatible({ name: "tercet", ...settings }),
};

function content(path) {
  const data = readFileSync(path).toString("base64");
  if (path.endsWith(".png")) return { type: "image-data", data, mediaType: "image/png" };
  if (path.endsWith(".pdf")) return { type: "file-data", data, mediaType: "application/pdf", filename: "file.pdf" };
  return { type: "text", text: readFileSync(path, "utf8") };
}

const read = tool({
  inputSchema: z.object({ path: z.string() }),
  execute: async ({ path }) => content(path),
  toModelOutput: ({ output }) => ({ type: "content", value: [output] }),
});
const result = streamText({
  model: providers[provider]()("local"),
  prompt,
  tools: { read },
  stopWhen: stepCountIs(50),
  onError: ({ error }) => console.log("Error:", error.responseBody ?? JSON.stringify(error)),
});
for await (const text of result.textStream) process.stdout.write(text);
