# frozen_string_literal: true

require 'json'
require 'openssl'
require 'securerandom'
require 'sinatra/base'

# Greets its user, or shows a number from each generator.
class App < Sinatra::Base
  OWN = Random.new

  def self.draw
    { rand: rand, own: OWN.rand, shuffle: (1..30).to_a.shuffle, openssl: OpenSSL::Random.random_bytes(9).bytes }
  end
  draw

  get '/' do
    params.key?('random') ? App.draw.to_json : "Hello, #{request.env['HTTP_X_PPCE_USER']}"
  end
end

run App
