# frozen_string_literal: true

# Reseeds the random number generators in each copy of a Ruby process. See freeze/gate.rs.

require '/etc/ppce/hook.so'

# The library defines this module, with `find_libraries` and `reseed_libraries`.
module PpceHook
  GATE = '/dev/shm/.ppce-gate'

  class << self
    def prepare
      find_libraries
      GC.start
      ObjectSpace.each_object(Random).reject(&:frozen?)
    end

    def reseed(generators)
      Random.srand
      generators.each { |generator| Random.instance_method(:initialize).bind(generator).call }
      reseed_libraries or raise 'OpenSSL could not be reseeded'
    end

    # This never raises, because the exception would surface in the app's own code.
    def wait_at_gate
      return unless File.exist?(GATE)

      found = prepare
      reseed(found)
      File.open(GATE, 'r+b') do |gate|
        next if gate.read(1)

        reseed(found)
        gate.syswrite('1')
      end
    rescue StandardError => e
      warn e.full_message
    end
  end
end

Signal.trap('URG') { PpceHook.wait_at_gate }
